"""A Django project in one file."""

from django.conf import settings
from django.core.management import execute_from_command_line
from django.http import HttpResponse
from django.urls import path

import app


def hello(request):
    if request.path == "/hold":
        app.hold()
    return HttpResponse(app.BODY)


urlpatterns = [path("", hello), path("hold", hello)]
settings.configure(ROOT_URLCONF=__name__, SECRET_KEY="test", ALLOWED_HOSTS=["*"])
execute_from_command_line()
