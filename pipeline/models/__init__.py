"""Trained models outside the pipeline: in MLflow, served, and asked directly."""
