"""Model training and hyperparameter search. `recipe`, `search` and `data.preview` can be imported without torch."""
