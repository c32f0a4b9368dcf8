# Stands in for a container engine: runs a server as its own child, as docker.sh asks.
while read -r order <orders; do
    case $order in
    "compose up -d")
        python3 model.py &
        server=$!
        ;;
    "compose stop")
        kill "$server"
        wait "$server"
        ;;
    esac
    echo "$order" >>carried-out
    echo >replies
done
