"""These are the job kinds that belong to no method and no measurement."""
