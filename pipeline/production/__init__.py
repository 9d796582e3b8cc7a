"""Running unattended: promoting what is better, and retraining on a schedule."""
