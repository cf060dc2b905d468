"""How a star combines the updates of a cohort."""
