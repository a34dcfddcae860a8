"""Following single requests through models, ensemble steps and BLS calls."""
