import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.file.Path;

/** Posts a file with the default client, which offers to upgrade to HTTP/2. */
public class Post {
  public static void main(String[] args) throws Exception {
    var request =
        HttpRequest.newBuilder(URI.create(args[2]))
            .header("Authorization", "Bearer " + args[1])
            .POST(HttpRequest.BodyPublishers.ofFile(Path.of(args[0])))
            .build();
    var reply = HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString());
    System.out.println(reply.body() + " " + reply.statusCode());
  }
}
