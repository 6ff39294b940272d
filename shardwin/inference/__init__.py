"""From a trained model to answers: a prediction for every row, and new data prepared as in training."""
