# GAPX's tables: its predictors and the baselines, from each source to every target.
seeds: [0, 1, 2, 3, 4]
runs:
  - configs: [paraphrase-qqp, paraphrase-paws, paraphrase-pit]
  - configs: [pairs-bow, pairs-bilstm, pairs-bert, pairs-bart]
    set: {data.benchmark: [qqp, paws, pit]}
