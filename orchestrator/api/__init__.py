"""The one interface between clients and the service, and the models that cross it."""
