"""Time each command, through the CLI and the API, beside its floor and its fastest peer."""
