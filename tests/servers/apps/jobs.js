// Answers at once, and finishes the job three seconds later.
const fs = require("fs");
const http = require("http");

fs.mkdirSync("jobs", { recursive: true });
http
  .createServer((request, response) => {
    fs.writeFileSync("jobs/report", "");
    setTimeout(() => fs.renameSync("jobs/report", "report"), 3000);
    response.end("hello\n");
  })
  .listen(process.env.PORT);
