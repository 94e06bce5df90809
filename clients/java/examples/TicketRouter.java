import static java.nio.charset.StandardCharsets.UTF_8;

import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.net.InetSocketAddress;
import java.nio.file.Path;
import java.util.List;
import outboard.*;

/**
 * Tunes a text classifier on a CSV with the columns "body" and "team", and then answers each POST
 * of a ticket with its team. Arguments: the worker's address, the CSV, the base model, and a port.
 */
public final class TicketRouter {
  public static void main(String[] args) throws IOException {
    var worker = Worker.connect(args[0]);
    var data =
        worker.pytorch().dataset(Path.of(args[1]), new DatasetOptions().text("body").label("team"));

    // The name makes this safe to run again: a restart finds the same job, wherever it has got to.
    var options = new JobOptions().task("text-classification").epochs(3).publish("router");
    var job = worker.pytorch().submit("router-" + data.id(), args[2], data, options);
    var ended = job.watch(now -> System.out.printf("step %d of %d%n", now.step(), now.steps()));
    if (ended.state() != JobInfo.JobState.SUCCEEDED) {
      throw new IllegalStateException(job + " is " + ended.state() + ": " + ended.error());
    }

    var router = worker.published("router");
    var server =
        HttpServer.create(new InetSocketAddress("127.0.0.1", Integer.parseInt(args[3])), 0);
    server.createContext("/", exchange -> route(router, exchange));
    server.start();
    System.out.println("listening on port " + server.getAddress().getPort());
  }

  private static void route(PublishedModel router, HttpExchange exchange) throws IOException {
    var ticket = new String(exchange.getRequestBody().readNBytes(1 << 20), UTF_8);
    router
        .classifyAsync(List.of(ticket))
        .whenComplete(
            (answers, failure) -> {
              if (failure == null) {
                reply(exchange, 200, answers.get(0).label());
              } else {
                reply(exchange, 502, failure.getMessage());
              }
            });
  }

  private static void reply(HttpExchange exchange, int status, String text) {
    try (exchange) {
      exchange.getResponseHeaders().set("Content-Type", "text/plain; charset=utf-8");
      exchange.sendResponseHeaders(status, 0);
      exchange.getResponseBody().write((text + "\n").getBytes(UTF_8));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
