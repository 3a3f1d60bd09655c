"""What a DataModule holds while a Trainer runs."""
