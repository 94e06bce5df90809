/**
 * Calls Outboard's workers: PyTorch, TensorFlow, TFLite and Caffe over gRPC.
 *
 * <pre>{@code
 * try (var worker = Worker.connect("127.0.0.1:7703");
 *     var lease = worker.openLease()) {
 *   var request = LoadModelRequest.newBuilder().setFile(lease.uploadFile(path).file()).build();
 *   var model = lease.own(lease.call(TfLiteServiceGrpc.getLoadModelMethod(), request).getModel());
 * }
 * }</pre>
 *
 * <p>Workers, leases and resources are thread-safe. A {@link outboard.Scope} belongs to its thread.
 */
package outboard;
