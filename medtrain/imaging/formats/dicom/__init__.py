"""DICOM through pydicom: image series, SEG and RTSTRUCT. No message repeats what a header says of a patient."""
