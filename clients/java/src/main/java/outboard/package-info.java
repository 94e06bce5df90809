/**
 * Calls Outboard's workers: PyTorch, TensorFlow, TFLite and Caffe, outside this process. Start with
 * {@link outboard.Worker}.
 *
 * <pre>{@code
 * try (var worker = Worker.connect("127.0.0.1:7701")) {
 *   var data = worker.pytorch().dataset(Path.of("churn.csv"), new DatasetOptions().label("churned"));
 *   worker.pytorch().submit("churn-1", data, new JobOptions().publish("churn")).await();
 *   var answers = worker.published("churn").classify(Map.of("age", List.of(41), "plan", List.of("gold")));
 * }
 * }</pre>
 *
 * <p>Workers, leases and their objects are thread-safe. Options are not, and a {@link
 * outboard.Scope} belongs to its thread.
 */
package outboard;
