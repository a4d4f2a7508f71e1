"""The part of a MONAI bundle that stock components would compute differently from `medtrain predict`.

This package is copied into each bundle as it is, so it imports only NumPy, nibabel and torch.
"""
