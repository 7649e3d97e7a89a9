"""HTML reports, CSV files and plots."""
