import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.protobuf.Message;
import io.grpc.CallOptions;
import io.grpc.MethodDescriptor;
import io.grpc.stub.ClientCalls;
import io.grpc.stub.StreamObserver;
import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.Array;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Base64;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CancellationException;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import outboard.Lease;
import outboard.LeaseLostException;
import outboard.LeaseOptions;
import outboard.Options;
import outboard.OutboardException;
import outboard.Resource;
import outboard.Scope;
import outboard.Tensors;
import outboard.Tls;
import outboard.Worker;
import outboard.v1.DataType;
import outboard.v1.File;
import outboard.v1.Handle;
import outboard.v1.Tensor;

/** Does what tests/languages/puppet.py tells it to, through the library's public interface. */
public final class Puppet {
  private final BufferedReader input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
  private final PrintStream output = new PrintStream(System.out, true, UTF_8);
  private final Map<String, String> settings = new HashMap<>();
  private final Map<String, Resource> resources = new HashMap<>();
  private final List<Long> drains = new CopyOnWriteArrayList<>();
  private Worker worker;
  private Lease lease;

  public static void main(String[] args) throws IOException {
    new Puppet().obey(null);
  }

  /** Answers commands until the scope is left. */
  private void obey(Scope scope) throws IOException {
    for (String line; (line = input.readLine()) != null && !line.equals("leave"); ) {
      List<Object> reply = new ArrayList<>();
      try {
        reply.addAll(run(scope, line.split("\t", -1)));
        reply.add(0, "ok");
      } catch (OutboardException e) {
        String step = e.metadata().getOrDefault("step", "");
        boolean lost = e instanceof LeaseLostException;
        reply = List.of(e.reason(), lost, e.code().value(), e.requestId(), step, e.getMessage());
      } catch (Exception e) {
        reply = List.of("NATIVE", false, 0, "", "", e);
      }
      Thread.interrupted();
      output.println(
          String.join("\t", reply.stream().map(String::valueOf).toList()).replace('\n', ' '));
    }
  }

  private List<?> run(Scope scope, String[] words) throws Exception {
    Resource held = words.length > 1 ? resources.get(words[1]) : null;
    switch (words[0]) {
      case "connect" -> connect(words);
      case "disconnect" -> worker.close();
      case "open" -> open();
      case "close" -> lease.close();
      case "save" -> lease.save(File.parseFrom(decode(words[1])), Path.of(words[2]));
      case "deallocate" -> held.deallocate();
      case "keep" -> scope.keep(held);
      case "enter" -> {
        try (var inner = Scope.open()) {
          output.println("ok");
          obey(inner);
        }
      }
      default -> {
        return ask(held, words);
      }
    }
    return List.of();
  }

  private List<?> ask(Resource held, String[] words) throws Exception {
    return switch (words[0]) {
      case "is_open" -> List.of(lease.isOpen());
      case "drains" -> drains;
      case "call" -> encode(lease.call(method(words), request(words)));
      case "unleased" -> encode(worker.call(method(words), request(words)));
      case "cancel" -> {
        var later = CompletableFuture.delayedExecutor(200, TimeUnit.MILLISECONDS);
        later.execute(Thread.currentThread()::interrupt);
        yield encode(lease.call(method(words), request(words)));
      }
      case "burst" -> burst(words);
      case "stream" -> stream(words);
      case "converse" -> converse(words);
      case "own" -> hold(lease.own(Handle.parseFrom(decode(words[1]))));
      case "upload" -> hold(lease.upload(tensor(words[1])));
      case "upload_file" -> hold(lease.uploadFile(Path.of(words[1])));
      case "read" -> encode(held.read());
      case "fetch" -> encode(lease.fetch(tensor(words[1])));
      case "retain" -> List.of(held.retain().referenceCount());
      case "release" -> {
        held.close();
        yield List.of(held.referenceCount());
      }
      case "infer" -> {
        var outputs = worker.infer(words[1], words[2], List.of(tensor(words[3])));
        yield encode(outputs.toArray(Tensor[]::new));
      }
      case "reverse" -> encode(Tensors.named("reversed", reverse(words[1], tensor(words[2]))));
      default -> throw new IllegalArgumentException("no such command");
    };
  }

  private void connect(String[] words) {
    settings.clear();
    for (String pair : List.of(words).subList(2, words.length)) {
      settings.put(pair.split("=", 2)[0], pair.split("=", 2)[1]);
    }
    String requestId = settings.get("request_id");
    var options = new Options().token(settings.get("token")).requestIds(() -> requestId);
    if (settings.containsKey("ca")) {
      options.tls(new Tls(path("ca"), path("cert"), path("key")));
    }
    time("timeout").ifPresent(options::timeout);
    time("retry_for").ifPresent(options::retryFor);
    worker = Worker.connect(words[1], options);
  }

  private void open() {
    drains.clear();
    var options = new LeaseOptions().maxBytes(settings.getOrDefault("max_bytes", ""));
    time("ttl").ifPresent(options::ttl);
    lease = worker.openLease(options.onDrain(left -> drains.add(left.toMillis())));
  }

  private List<String> burst(String[] words) throws Exception {
    Callable<Message> call = () -> lease.call(method(words), request(words));
    var threads = Executors.newCachedThreadPool();
    List<String> replies = new ArrayList<>();
    var calls = threads.invokeAll(Collections.nCopies(Integer.parseInt(words[3]), call));
    threads.shutdown();
    for (var reply : calls) {
      replies.addAll(encode(reply.get()));
    }
    return replies;
  }

  private List<String> stream(String[] words) throws Exception {
    List<String> replies = new ArrayList<>();
    try {
      lease.stream(
          method(words),
          request(words),
          reply -> {
            replies.addAll(encode(reply));
            if (words.length > 3 + replies.size()) {
              nested(words[3 + replies.size()]);
            }
            if (replies.size() == Integer.parseInt(words[3])) {
              throw new CancellationException();
            }
          });
    } catch (CancellationException e) {
      // That is how a consumer stops.
    }
    return replies;
  }

  private void nested(String command) {
    try {
      run(null, command.split(" ", -1));
    } catch (Exception e) {
      throw new IllegalStateException(e);
    }
  }

  private List<String> converse(String[] words) throws Exception {
    List<String> replies = new ArrayList<>();
    var finished = new CompletableFuture<List<String>>();
    var requests =
        ClientCalls.asyncBidiStreamingCall(
            lease.channel().newCall(method(words), CallOptions.DEFAULT),
            new StreamObserver<Message>() {
              @Override
              public void onNext(Message reply) {
                replies.addAll(encode(reply));
              }

              @Override
              public void onError(Throwable failure) {
                finished.completeExceptionally(failure);
              }

              @Override
              public void onCompleted() {
                finished.complete(replies);
              }
            });
    Collections.nCopies(Integer.parseInt(words[3]), request(words)).forEach(requests::onNext);
    requests.onCompleted();
    return finished.get();
  }

  private static Tensor reverse(String type, Tensor tensor) {
    long[] shape = tensor.getShapeList().stream().mapToLong(Long::longValue).toArray();
    Tensor made =
        switch (type) {
          case "bool" -> Tensors.of(reversed(Tensors.booleans(tensor)), shape);
          case "int16" -> Tensors.of(reversed(Tensors.shorts(tensor)), shape);
          case "int32" -> Tensors.of(reversed(Tensors.ints(tensor)), shape);
          case "int64" -> Tensors.of(reversed(Tensors.longs(tensor)), shape);
          case "float32" -> Tensors.of(reversed(Tensors.floats(tensor)), shape);
          case "float64" -> Tensors.of(reversed(Tensors.doubles(tensor)), shape);
          case "string" -> Tensors.of(reversed(Tensors.strings(tensor)), shape);
          default -> {
            var dtype = DataType.valueOf("DATA_TYPE_" + type.toUpperCase());
            var bytes = new byte[tensor.getData().size()];
            Tensors.data(tensor, dtype).get(bytes);
            yield Tensors.of(dtype, reversed(bytes), shape);
          }
        };
    return shape.length == 0 ? Tensors.scalar(made) : made;
  }

  private static <A> A reversed(A array) {
    for (int i = 0, j = Array.getLength(array) - 1; i < j; i++, j--) {
      Object first = Array.get(array, i);
      Array.set(array, i, Array.get(array, j));
      Array.set(array, j, first);
    }
    return array;
  }

  @SuppressWarnings("unchecked")
  private static MethodDescriptor<Message, Message> method(String[] words) throws Exception {
    int dot = words[1].lastIndexOf('.');
    Class<?> stubs = Class.forName(words[1].substring(0, dot) + "Grpc");
    var getter = stubs.getMethod("get" + words[1].substring(dot + 1) + "Method");
    return (MethodDescriptor<Message, Message>) getter.invoke(null);
  }

  private static Message request(String[] words) throws Exception {
    return method(words).parseRequest(new ByteArrayInputStream(decode(words[2])));
  }

  private List<Long> hold(Resource resource) {
    resources.put(Long.toString(resource.handle().getId()), resource);
    return List.of(resource.handle().getId());
  }

  private Path path(String setting) {
    return settings.containsKey(setting) ? Path.of(settings.get(setting)) : null;
  }

  private Optional<Duration> time(String setting) {
    return Optional.ofNullable(settings.get(setting)).map(Long::valueOf).map(Duration::ofMillis);
  }

  private static Tensor tensor(String text) throws IOException {
    return Tensor.parseFrom(decode(text));
  }

  private static byte[] decode(String text) {
    return Base64.getDecoder().decode(text);
  }

  private static List<String> encode(Message... messages) {
    return List.of(messages).stream()
        .map(message -> Base64.getEncoder().encodeToString(message.toByteArray()))
        .toList();
  }
}
