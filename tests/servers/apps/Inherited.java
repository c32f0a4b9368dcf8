import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.net.Socket;
import java.nio.channels.ServerSocketChannel;

public class Inherited {
    public static void main(String[] args) throws Exception {
        ServerSocketChannel listener = (ServerSocketChannel) System.inheritedChannel();
        while (true) {
            try (Socket client = listener.accept().socket()) {
                BufferedReader request = new BufferedReader(new InputStreamReader(client.getInputStream()));
                String line;
                do {
                    line = request.readLine();
                } while (line != null && !line.isEmpty());
                if (line != null) {
                    client.getOutputStream().write("HTTP/1.0 200 OK\r\n\r\nhello\n".getBytes());
                }
            }
        }
    }
}
