// Answers each datagram with its own text, after it has made sure that it may broadcast.
package main

import (
	"log"
	"net"
	"os"
)

func main() {
	socket, err := net.ListenPacket("udp", ":"+os.Getenv("PORT"))
	if err != nil {
		log.Fatal(err)
	}
	buffer := make([]byte, 1500)
	for {
		length, peer, err := socket.ReadFrom(buffer)
		if err != nil {
			log.Fatal(err)
		}
		// The address of all of loopback, with a port that the test has reserved.
		everyone, _ := net.ResolveUDPAddr("udp", "127.255.255.255:"+os.Getenv("PORT"))
		if _, err := socket.WriteTo(nil, everyone); err != nil {
			log.Fatal(err)
		}
		if _, err := socket.WriteTo(append([]byte("0 "), buffer[:length]...), peer); err != nil {
			log.Fatal(err)
		}
	}
}
