# The trainer that ships with autotune.
name: native
