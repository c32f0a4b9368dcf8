// Asio adds a socket to its epoll set when it opens it, which is before the bind.
#include <asio.hpp>
#include <string>

using asio::ip::tcp;

static void accept_next(tcp::acceptor &acceptor) {
    acceptor.async_accept([&](asio::error_code error, tcp::socket client) {
        std::string request;
        std::string reply = "HTTP/1.0 200 OK\r\nContent-Length: 6\r\n\r\nhello\n";
        if (!error) asio::read_until(client, asio::dynamic_buffer(request), "\r\n\r\n", error);
        if (!error) asio::write(client, asio::buffer(reply), error);
        accept_next(acceptor);
    });
}

int main() {
    asio::io_context context;
    tcp::acceptor acceptor(context, tcp::endpoint(tcp::v4(), @PORT@));
    accept_next(acceptor);
    context.run();
}
