package outboard;

import java.util.List;

/**
 * A classifier's answer for one input.
 *
 * @param label The likeliest class.
 * @param score Its probability.
 * @param scores That of every class, in the order of the model's labels.
 */
public record Prediction(String label, float score, List<Float> scores) {}
