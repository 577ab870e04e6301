"""Language and speech models, from the forms that they are published in to one canonical form."""
