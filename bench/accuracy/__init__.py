"""The training runs behind the accuracy tables of docs/models.md."""
