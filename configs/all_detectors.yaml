# Overlay: every detector of the GNOME paper that one pass of a classifier can supply.
ood:
  detectors:
    - msp
    - scaling
    - energy
    - d2u
    - lof
    - md_pre
    - md_ft
    - knn_pre
    - knn_ft
    - gnome
    - gnome+max
    - gnome+no_norm
    - gnome+no_norm+max
    - gnome+min_max
    - gnome+knn
    - md_concatenate
    - md_average
    - md_pre+last_avg
    - md_pre+first_last_avg
    - gnome+last_avg
    - gnome+first_last_avg
