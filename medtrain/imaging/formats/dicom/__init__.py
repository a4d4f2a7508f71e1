"""DICOM through pydicom: image series, SEG and RTSTRUCT. No message or note repeats what a header says of a patient."""
