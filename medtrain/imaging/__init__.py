"""One volume: file formats, geometry, labels, resampling and pictures."""
