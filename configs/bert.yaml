# Overlay: BERT-base with unchanged settings.
model:
  init_args:
    backbone: google-bert/bert-base-uncased
