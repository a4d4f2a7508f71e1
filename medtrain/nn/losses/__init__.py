"""The default loss, the targets that losses take, and what makes any loss right for unlabelled voxels."""
