"""The fitting of transforms: imputation, encoding, scaling, PCA, whitening and kernels."""
