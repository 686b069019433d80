"""One script for each further job. The trainers never import these."""
