"""One reader per label format. Each finds its files in a directory and reads them into `RawAnnotations`."""
