"""The phases of a step under each library that shards a model of plain torch modules."""
