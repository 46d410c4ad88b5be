"""What people see of a run: its summary, its progress, and report.html."""
