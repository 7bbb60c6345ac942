coordinator: python -m coordinator run $JOB --local-workers 0 --no-flower
gpu: celery -A tasks worker -Q gpu
cpu: celery -A tasks worker -Q cpu
flower: celery -A tasks flower
