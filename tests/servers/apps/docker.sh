#!/bin/sh
# Stands in for the docker command: passes its arguments to engine.sh and waits until they are carried out.
[ "$2" != version ] || exit 0
echo "$*" >orders
cat replies
