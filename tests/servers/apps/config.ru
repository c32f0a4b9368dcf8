run(lambda do |env|
  if env["PATH_INFO"] == "/hold"
    File.write("#{ENV["TEST_ROOT"]}/journal", "#{Process.pid} hold\n", mode: "a")
    sleep 0.02 until File.exist?("#{ENV["TEST_ROOT"]}/gate")
  end
  [200, { "content-length" => "6" }, ["hello\n"]]
end)
