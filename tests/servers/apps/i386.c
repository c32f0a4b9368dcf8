// A 32-bit server that needs no 32-bit C library. With SOCKETCALL it makes its socket calls the old
// way, as Go and older C libraries do.

static int call(int number, int a, int b, int c, int d) {
    __asm__ volatile("int $0x80" : "+a"(number) : "b"(a), "c"(b), "d"(c), "S"(d) : "memory");
    return number;
}

static int socket_call(int number, int old_number, int a, int b, int c) {
#ifdef SOCKETCALL
    int arguments[] = {a, b, c, 0};
    return call(102, old_number, (int)arguments, 0, 0);
#else
    return call(number, a, b, c, 0);
#endif
}

void _start(void) {
    static const char reply[] = "HTTP/1.0 200 OK\r\n\r\nhello\n";
    static unsigned char address[16] = {2, 0, @PORT@ >> 8, @PORT@ & 255}, request[1024];
    int listener = socket_call(359, 1, 2, 1, 0);
    if (socket_call(361, 2, listener, (int)address, 16) || socket_call(363, 4, listener, 1, 0))
        call(1, 1, 0, 0, 0);
    for (;;) {
        int client = socket_call(364, 18, listener, 0, 0);
        if (call(3, client, (int)request, sizeof request, 0) > 0)
            call(4, client, (int)reply, sizeof reply - 1, 0);
        call(6, client, 0, 0, 0);
    }
}
