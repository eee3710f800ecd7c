"""From responses to marks, and from marks to a Result. No model is needed."""
