"""Works out the type, shape and strides of an op's result without running it."""
