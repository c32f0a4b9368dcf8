require("net")
  .createServer({ allowHalfOpen: true }, (socket) => socket.on("error", () => {}).pipe(socket))
  .listen(process.argv[2], "127.0.0.1");
