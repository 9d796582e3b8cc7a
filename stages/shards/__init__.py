"""What stages exchange: WebDataset tars, and the parquet index that is their authority."""
