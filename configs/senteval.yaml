# Overlay: probes as SentEval runs them, with all its sentences and its grid of 36 networks. Meant for a GPU.
probe: {source: senteval, size: all, classifier: senteval}
