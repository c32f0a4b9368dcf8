const app = require("express")();
app.get("/", (request, response) => response.send("hello\n"));
app.listen(process.env.PORT, "127.0.0.1");
