"""Frame selection and automatic labeling, for `edgeyolo label`."""
