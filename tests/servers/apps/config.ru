run ->(_env) { [200, { "content-length" => "6" }, ["hello\n"]] }
