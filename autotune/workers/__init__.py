"""Ray: warm actors, gangs and deadlines. Any ending of a trial becomes an outcome."""
