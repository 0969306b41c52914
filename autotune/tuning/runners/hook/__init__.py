"""The driver sets up the hook of `trainers/attach/` here, and reads its reports."""
