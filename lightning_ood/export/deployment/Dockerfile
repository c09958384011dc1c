# docker build -t my-guard . && docker run -e LIGHTNING_OOD_TOKEN -p 127.0.0.1:8000:8000 my-guard
FROM python:3.12-slim
ENV ORT_DISABLE_TELEMETRY=1
WORKDIR /guard
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
# Only the export's own files: the folder may also hold a log of users' texts.
COPY export.json guard.onnx guard.onnx.data *tokenizer.json onnx_guard.py wording.py serve.py ./
COPY serving/*.py serving/page.html serving/
RUN python -m compileall -q .
USER nobody
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request; urllib.request.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["python", "serve.py", "--host", "0.0.0.0"]
