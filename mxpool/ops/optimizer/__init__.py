"""The optimizer's update of all of a model's weights, as one operator."""
