"""What summaries and answers reveal of real rows."""
