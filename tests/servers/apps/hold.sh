# Says so in the test's journal, and ends once the test opens its gate.
echo "$$ hold" >>"$TEST_ROOT/journal"
until [ -e "$TEST_ROOT/gate" ]; do sleep 0.1; done
