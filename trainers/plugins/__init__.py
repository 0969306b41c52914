"""These modules apply the technique of a plug-in to the model and to the optimizer."""
